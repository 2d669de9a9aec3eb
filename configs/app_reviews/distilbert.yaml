# torchmc-train --config configs/app_reviews/distilbert.yaml
# A short run on a subset, sized for a CPU.
# The file is amazon.csv of github.com/pycaret/datasets: 20,000 app reviews. Set --data.path to it.
data:
  class_path: lightning_modules.data.TextFile
  init_args:
    path: amazon.csv
    text: reviewText
    label: Positive
    groups:
      conditions:
        Contains game: {reviewText: {contains: game}}
        Contains free: {reviewText: {contains: free}}
        Contains Kindle: {reviewText: {contains: Kindle}}
        Contains love: {reviewText: {contains: love}}
        Contains work: {reviewText: {contains: work}}
    batch_size: 16
    max_rows: 1000
model:
  backbone: text_transformer
  pretrained: distilbert/distilbert-base-uncased
  max_tokens: 48
  learning_rate: 0.00005
trainer:
  max_epochs: 1
