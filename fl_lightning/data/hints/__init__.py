"""What a source suspects of its data but cannot know, with the setting that settles it."""
