# torchmc-train --config configs/app_reviews/resnet56.yaml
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
    batch_size: 4
    max_rows: 600
model:
  backbone: text_resnet
  learning_rate: 0.001
trainer:
  max_epochs: 1
