"""Classifier and image models, as scripts reach them."""

MODELS_PREFIX = "models."
CLASSIFY, GENERATE_IMAGES = "models.classify", "models.generateImages"
