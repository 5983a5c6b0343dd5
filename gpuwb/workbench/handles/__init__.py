"""Plans, campaigns, results and watches, as the library hands them out."""
