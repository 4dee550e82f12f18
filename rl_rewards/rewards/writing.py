"""What the rewards that count words must know about writing systems."""

# These scripts put no spaces between words. The text goes inside [...] in a pattern of the `regex` module.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
