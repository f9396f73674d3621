PNG = {"type": "image", "data": "iVBORw0KGgoAAAANSUhEUg==", "mimeType": "image/png"}
PNG_URL = f"data:image/png;base64,{PNG['data']}"
QUESTIONS = {
    "mood": {"type": "choice", "instructions": "How do they feel?", "criteria": {"glad": "Pleased", "sad": "Upset"}},
    "haste": {"type": "score", "instructions": "How urgent is it?", "criteria": ["never", "soon", "now"]},
    "spam": {"type": "bool", "instructions": "Is it spam?", "criteria": {"true": "An advert", "false": "Sincere"}},
}
CONTEXT = {"state": {"message": "I love it"}, "questions": QUESTIONS}
ANSWERS = {
    "mood": {"type": "choice", "choice": "glad", "probabilities": {"glad": 0.9, "sad": 0.1}, "confidence": 0.8},
    "haste": {"type": "score", "score": 0.5, "confidence": 0.4},
    "spam": {"type": "bool", "probability": 0.25},
}
SYSTEM_ONE = {
    "id": "r1",
    "answers": ANSWERS | {"spam": {"type": "noul", "noul": 0.25}},
    "usage": {"input_tokens": 1000, "output_tokens": 3},
}
