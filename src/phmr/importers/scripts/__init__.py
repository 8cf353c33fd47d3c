"""Parse transcripts and screenplays, align them to subtitles, and extract dialogue and behaviors."""
