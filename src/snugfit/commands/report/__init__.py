"""A run as people see it: `report.html`, and TensorBoard events."""
