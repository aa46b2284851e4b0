"""What is particular to Chinese: its substitutes, and the words that carry its logic."""
