"""What happens after training: loading, evaluating, comparing and exporting policies."""
