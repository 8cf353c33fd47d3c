"""Generate multiple-choice questions from behaviors or speaker turns."""
