"""The steps of `import show`: subtitles, scripts, cast, splits and questions."""
