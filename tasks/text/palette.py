"""The default number of homophones that an attack tries for a character. Plug-ins import it from here."""

HOMOPHONES = 8
