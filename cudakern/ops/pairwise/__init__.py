"""What the folding models' ops share: their precisions, their checks and their derivatives."""
