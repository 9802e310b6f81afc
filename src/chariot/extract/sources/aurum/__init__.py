"""Read a delivery: the raw CPRD Aurum files, with linked hospital and death data."""
