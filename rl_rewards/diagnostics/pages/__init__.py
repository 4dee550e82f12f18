"""What the audit, the report and the comparison share: tallies of scores, and the pages that show them."""
