"""Classifier and image models, which scripts call as `models.classify` and `models.generateImages`."""

MODELS_PREFIX = "models."
CLASSIFY, GENERATE_IMAGES = "models.classify", "models.generateImages"
