"""Newton's equations for a penalised likelihood, whose weights change at every step."""
