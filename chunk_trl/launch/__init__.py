"""What every recipe shares: its flags, the device, loading, the output folder, and the run from banner to push."""
