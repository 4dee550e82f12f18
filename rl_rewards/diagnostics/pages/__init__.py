"""What the audit and the run report share: tallies of scores, and the HTML pages that show them."""
