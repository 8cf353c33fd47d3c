"""Features from frozen pretrained text models."""
