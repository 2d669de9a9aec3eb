"""Small simulated datasets, written in the layouts that their publishers use."""

import gzip
import io
import tarfile
import zipfile

import numpy as np
import pandas as pd
from PIL import Image

ROWS = 60
ATTRIBUTES = (
    "Male Arched_Eyebrows Bangs Big_Lips Chubby Double_Chin Eyeglasses High_Cheekbones "
    "Mouth_Slightly_Open Oval_Face Pale_Skin Receding_Hairline Smiling Straight_Hair Wavy_Hair "
    "Wearing_Hat Young Blond_Hair"
)


def zipped(members):
    stored = io.BytesIO()
    with zipfile.ZipFile(stored, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stored.getvalue()


def tarred(members):
    stored = io.BytesIO()
    with tarfile.open(fileobj=stored, mode="w:gz") as archive:
        for name, content in members.items():
            content = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return stored.getvalue()


def picture(pixels, kind="PNG"):
    stored = io.BytesIO()
    Image.fromarray(np.asarray(pixels, np.uint8)).save(stored, kind)
    return stored.getvalue()


def columns(**choices):
    """Each column cycles through its choices, so that the counts are known."""
    return pd.DataFrame({name: np.resize(values, ROWS) for name, values in choices.items()})


def acs_income():
    people = columns(
        SERIALNO=["2018HU1"],
        AGEP=[16, 17, 40, 70],
        PINCP=[100, 50_000, 50_001],
        WKHP=[40, 40, 40, 40, np.nan],
        RAC1P=[1],
        SEX=[2],
        **{name: [1] for name in ("PWGTP", "COW", "SCHL", "MAR", "OCCP", "POBP", "RELP")},
    )
    return {"csv_pca.zip": zipped({"psam_p06.csv": people.to_csv(index=False)})}


def bank_marketing():
    calls = columns(
        age=[27, 28, 37, 48, 47],
        job=["retired", "unknown"],
        marital=["single", "married"],
        education=["primary"],
        housing=["yes", "no"],
        day=[1, 2],
        y=["no", "no", "yes"],
    )
    inner = zipped({"bank-full.csv": calls.to_csv(sep=";", index=False), "bank.csv": "other"})
    return {"bank+marketing.zip": zipped({"bank.zip": inner})}


def credit_default():
    clients = columns(
        ID=range(ROWS), SEX=[1, 2], EDUCATION=[1, 2, 3], MARRIAGE=[1, 2], AGE=range(21, 66)
    )
    clients["default payment next month"] = np.resize([0, 0, 0, 1], ROWS)
    # Nothing kept up today writes the old format. The reader tells the two apart by content.
    sheet = io.BytesIO()
    codes = [f"X{number}" for number in range(clients.shape[1])]
    rows = pd.DataFrame([codes, list(clients), *clients.to_numpy()])
    rows.to_excel(sheet, index=False, header=False)
    member = {"default of credit card clients.xls": sheet.getvalue()}
    return {"default+of+credit+card+clients.zip": zipped(member)}


def hmda():
    names = ("applicant_ethnicity", "applicant_sex", "applicant_race_1")
    parts = {
        "features": columns(as_of_year=[2017], loan_amount=range(ROWS), purchaser_type=[0, 1]),
        "protected": columns(
            **dict.fromkeys(names, (1, 2, 3)), co_applicant_sex=[2], co_applicant_race_1=[3]
        ),
        "target": columns(action_taken=[1, 3, 4, 8, 6, 7]),
    }
    return {
        f"2017-TX-{part}.zip": zipped(
            {f"data/2017/TX/2017-TX-{part}.csv": rows.to_csv(index=False)}
        )
        for part, rows in parts.items()
    }


def meps():
    flags = ["RACE=NW", *(f"{name}={n}" for name in ("REGION", "POVCAT") for n in range(1, 5))]
    files = {}
    for part, age, label in (("train", 18, 0), ("test", 65, 1)):
        people = columns(AGE=[age], **dict.fromkeys(flags, (0.0, 1.0)))
        text = ", ".join(people) + "\n" + people.to_csv(index=False, header=False)
        files[f"meps_{part}_processed.csv"] = text.encode()
        files[f"mepsdata_{part}_labels.txt"] = b"UTILIZATION\r\n" + b"%d\r\n" % label * ROWS
    return files


def celeba():
    faces = columns(image_id=["1.jpg"], **dict.fromkeys(ATTRIBUTES.split(), (1, -1, -1)))
    pixels = np.zeros((218, 178, 3))
    pixels[16:202] = 255  # the central square is white, the margins black
    members = {
        "list_attr_celeba.csv": faces.to_csv(index=False),
        "img_align_celeba/1.jpg": picture(pixels, "JPEG"),
    }
    return {"celeba.tar.gz": tarred(members)}


def camelyon17():
    patches = columns(
        patient=["004"],
        node=[4],
        x_coord=[1],
        y_coord=[2],
        tumor=[0, 1],
        slide=[0, 4, 5],
        center=[0],
    )
    name = "patches/patient_004_node_4/patch_patient_004_node_4_x_1_y_2.png"
    members = {"metadata.csv": patches.to_csv(), name: picture(np.full((96, 96, 4), 255))}
    return {"camelyon17.tar.gz": tarred(members)}


def civilcomments():
    comments = columns(
        comment_text=['one line\nand "another"', "fine", "a good point", "so bad", "fine", ""],
        toxicity=[0.5, 0.49],
        LGBTQ=[0, 1],
        other_religions=[0],
        **dict.fromkeys(("male", "female", "christian", "muslim", "black", "white"), (0, 0.5, 1)),
    )
    return {"civilcomments.tar.gz": tarred({"all_data_with_identities.csv": comments.to_csv()})}


def amazon_polarity():
    train = columns(stars=[1, 2], title=["Love it", "Meh", "N/A"], body=["a start, against all"])
    test = columns(stars=[2], title=["A book"], body=["good"])
    members = {
        f"amazon_review_polarity_csv/{part}.csv": rows.to_csv(index=False, header=False)
        for part, rows in (("train", train), ("test", test))
    }
    return {"amazon_review_polarity_csv.tgz": tarred(members)}


def qmnist():
    digits = columns(digit=range(10), series=[0, 4], writer=[330, 2400], form=[7])
    pixels = np.random.RandomState(0).randint(0, 256, (ROWS - 10, 28, 28), dtype=np.uint8)
    labels = digits.to_csv(sep="\t", index=False, header=False)  # it goes on past the images
    return {
        "t10k-images-idx3-ubyte.gz": gzip.compress(bytes(16) + pixels.tobytes()),
        "qmnist-test-labels.tsv.gz": gzip.compress(labels.encode()),
    }


def own_files(folder):
    """The files that the configs in configs/own and configs/app_reviews name."""
    random = np.random.RandomState(0)
    table = pd.DataFrame(
        {
            "income": random.normal(50_000, 10_000, 600).round(),
            "sex": random.choice(["F", "M"], 600),
            "region": random.choice(["NA", "007", "=1+1"], 600),
        }
    )
    table["outcome"] = np.where(
        random.logistic(size=600) < table["income"] / 5000 - 10, "yes", "no"
    )
    table.to_csv(folder / "table.csv", index=False)
    ill = random.logistic(size=(600, 3)) < table[["income"]].to_numpy() / 5000 - 11
    table[["asthma", "diabetes", "stroke"]] = np.where(
        ill, ["yes", "1", "TRUE"], ["no", "0", "-100"]
    )
    table.loc[::2, "stroke"] = np.where(ill[::2, 2], "TRUE", "FALSE")
    table.drop(columns="outcome").to_csv(folder / "labels.csv", index=False)
    reviews = columns(reviewText=["love this free game", "does not work"], Positive=[1, 0])
    reviews.to_csv(folder / "amazon.csv", index=False)
    (folder / "images").mkdir()
    for name, shade in (("dark.png", 0), ("light.png", 255)):
        (folder / "images" / name).write_bytes(picture(np.full((8, 12), shade)))
    photos = columns(file=["dark.png", "light.png"], outcome=["cat", "dog"], camera=list("abc"))
    photos.to_csv(folder / "images/metadata.csv", index=False)


DATASETS = (
    acs_income,
    bank_marketing,
    credit_default,
    hmda,
    meps,
    celeba,
    camelyon17,
    civilcomments,
    amazon_polarity,
    qmnist,
)
