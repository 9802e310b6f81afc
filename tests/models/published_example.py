"""The worked example of Pate et al. (2025): the predictor values and the 15 risks, in percent."""

EXAMPLE_PERSON = {
    "sex": "female",
    "age": "70",
    "ethnicity": "black caribbean",
    "imd": "10",
    "diabetes": "none",
    "smoking": "current",
    "sbp": "160",
    "bmi": "30",
    "nonhdl": "10",
    "height_cm": "165",
}
FIRST_VISIT_RISKS = ["23.15", "17.71", "20.90", "18.82", "16.90", "19.42", "21.15", "19.27", "6.95"]
FOLLOW_UP_RISKS = ["24.38", "14.78", "13.21", "11.77", "10.48", "9.31"]
