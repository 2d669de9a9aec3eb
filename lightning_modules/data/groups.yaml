# Each dataset's groups in the paper's order, as conditions of torchmc.Groups.
# Membership is the paper's; each name says what its condition really selects.
acs_income:
  Black, age 18-99: {RAC1P: 2, AGEP: {">=": 18, "<=": 99}}
  Black women: {RAC1P: 2, SEX: 2}
  Women: {SEX: 2}
  Never married: {MAR: 5}
  American Indian: {RAC1P: 3}
  Age 65+: {AGEP: {">=": 65}}
  White women, age 18+: {RAC1P: 1, SEX: 2, AGEP: {">=": 18}}
  Multiracial: {RAC1P: 9}
  Asian: {RAC1P: 6}
bank_marketing:
  Management: {job: management}
  Technician: {job: technician}
  Entrepreneur: {job: entrepreneur}
  Blue-collar: {job: blue-collar}
  Retired: {job: retired}
  Married: {marital: married}
  Single: {marital: single}
  Primary education: {education: primary}
  Secondary education: {education: secondary}
  Tertiary education: {education: tertiary}
  Housing loan: {housing: "yes"}
  No housing loan: {housing: "no"}
  Age up to 27: {age: {"<=": 27}}
  Age 28-37: {age: {">=": 28, "<=": 37}}
  Age 48+: {age: {">=": 48}}
credit_default:
  Male, under 30: {SEX: 1, AGE: {"<": 30}}
  Single: {MARRIAGE: 2}
  Single, over 30: {MARRIAGE: 2, AGE: {">": 30}}
  Female: {SEX: 2}
  Married, under 30: {MARRIAGE: 1, AGE: {"<": 30}}
  Married, over 60: {MARRIAGE: 1, AGE: {">": 60}}
  High school: {EDUCATION: 3}
  High school, married: {EDUCATION: 3, MARRIAGE: 1}
  High school, over 40: {EDUCATION: 3, AGE: {">": 40}}
  University, under 25: {EDUCATION: 2, AGE: {"<": 25}}
  Female, university: {SEX: 2, EDUCATION: 2}
  Graduate school: {EDUCATION: 1}
  Female, graduate school: {SEX: 2, EDUCATION: 1}
hmda:
  Hispanic or Latino: {applicant_ethnicity: 1}
  Not Hispanic or Latino: {applicant_ethnicity: 2}
  Ethnicity not provided: {applicant_ethnicity: 3}
  Female: {applicant_sex: 2}
  Male: {applicant_sex: 1}
  Female co-applicant: {co_applicant_sex: 2}
  Male co-applicant: {co_applicant_sex: 1}
  Black: {applicant_race_1: 3}
  Asian: {applicant_race_1: 2}
  Native American or Alaskan: {applicant_race_1: 1}
  Black co-applicant: {co_applicant_race_1: 3}
  Asian co-applicant: {co_applicant_race_1: 2}
meps:
  Age 0-18: {AGE: {">=": 0, "<=": 18}}
  Age 19-34: {AGE: {">=": 19, "<=": 34}}
  Age 35-50: {AGE: {">=": 35, "<=": 50}}
  Age 51-64: {AGE: {">=": 51, "<=": 64}}
  Age 65-79: {AGE: {">=": 65, "<=": 79}}
  Not white: {RACE=NW: 1}
  Northeast: {REGION=1: 1}
  Midwest: {REGION=2: 1}
  South: {REGION=3: 1}
  West: {REGION=4: 1}
  Poverty category 1: {POVCAT=1: 1}
  Poverty category 2: {POVCAT=2: 1}
  Poverty category 3: {POVCAT=3: 1}
  Poverty category 4: {POVCAT=4: 1}
celeba:
  Male: {Male: 1}
  Female: {Male: -1}
  Arched eyebrows: {Arched_Eyebrows: 1}
  Bangs: {Bangs: 1}
  Big lips: {Big_Lips: 1}
  Chubby: {Chubby: 1}
  Double chin: {Double_Chin: 1}
  Eyeglasses: {Eyeglasses: 1}
  High cheekbones: {High_Cheekbones: 1}
  Mouth slightly open: {Mouth_Slightly_Open: 1}
  Oval face: {Oval_Face: 1}
  Pale skin: {Pale_Skin: 1}
  Receding hairline: {Receding_Hairline: 1}
  Smiling: {Smiling: 1}
  Straight hair: {Straight_Hair: 1}
  Wavy hair: {Wavy_Hair: 1}
  Wearing hat: {Wearing_Hat: 1}
  Young: {Young: 1}
camelyon17:
  Hospital 0: {center: 0}
  Hospital 1: {center: 1}
  Hospital 2: {center: 2}
  Hospital 3: {center: 3}
  Hospital 4: {center: 4}
  Slide 0: {slide: 0}
  Slide 4: {slide: 4}
  Slide 8: {slide: 8}
  Slide 12: {slide: 12}
  Slide 16: {slide: 16}
  Slide 20: {slide: 20}
  Slide 24: {slide: 24}
  Slide 28: {slide: 28}
  Slide 32: {slide: 32}
  Slide 36: {slide: 36}
  Slide 40: {slide: 40}
  Slide 44: {slide: 44}
  Slide 48: {slide: 48}
# Apart from LGBTQ and other_religions, a column is the share of annotators who saw the identity.
civilcomments:
  Male, all annotators: {male: 1}
  Female, all annotators: {female: 1}
  LGBTQ: {LGBTQ: 1}
  Not LGBTQ: {LGBTQ: 0}
  Christian, all annotators: {christian: 1}
  Christian, no annotator: {christian: 0}
  Muslim, all annotators: {muslim: 1}
  Muslim, no annotator: {muslim: 0}
  Other religions: {other_religions: 1}
  Black, all annotators: {black: 1}
  Black, no annotator: {black: 0}
  White, all annotators: {white: 1}
  White, no annotator: {white: 0}
# These are case-sensitive substrings, not words: "star" is found in "start".
amazon_polarity:
  Contains expensive: {text: {contains: expensive}}
  Contains cheap: {text: {contains: cheap}}
  Contains food: {text: {contains: food}}
  Contains health: {text: {contains: health}}
  Contains music: {text: {contains: music}}
  Contains book: {text: {contains: book}}
  Contains movie: {text: {contains: movie}}
  Contains tech: {text: {contains: tech}}
  Contains exercise: {text: {contains: exercise}}
  Contains garbage: {text: {contains: garbage}}
  Contains terrible: {text: {contains: terrible}}
  Contains incredible: {text: {contains: incredible}}
  Contains love: {text: {contains: love}}
  Contains again: {text: {contains: again}}
  Contains star: {text: {contains: star}}
# Not in the paper. NIST numbered the writers as it collected their forms.
qmnist:
  Census employees: {series: 0}
  Students: {series: 4}
  Writers up to 349: {writer: {"<=": 349}}
  Writers 350-499: {writer: {">=": 350, "<=": 499}}
  Writers 2350-2474: {writer: {">=": 2350, "<=": 2474}}
  Writers from 2475: {writer: {">=": 2475}}
# The demo's population.
simulated:
  women: {sex: female}
  men: {sex: male}
  rural: {area: rural}
  urban: {area: urban}
  under 30: {age: {"<": 30}}
  over 60: {age: {">": 60}}
  newcomers: {newcomer: true}
