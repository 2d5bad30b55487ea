"""Ready pipelines for five kinds of trainer. Each is `(url, **options) -> Pipeline`, made of public stages."""
