"""What a run trains, as it is saved, compared and loaded."""
