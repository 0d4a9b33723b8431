"""Discovery, validation, preprocessing, caching and splitting of cases."""
