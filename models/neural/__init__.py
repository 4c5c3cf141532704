"""GRU4Rec and HGRU4Rec. `inference` runs exported arrays, and only the other modules import torch."""
