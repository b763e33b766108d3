"""`multicourse soup` as a script: python scripts/soup.py runs/ingredients --out runs/soup"""

from multicourse.commands import SOUP

if __name__ == "__main__":
    raise SystemExit(SOUP.run())
