/** The store key, with `~` for the two characters that a URL would need escaped. */
export function refOf(storeKey: string): string {
  return storeKey.replace(/[%#]/g, '~');
}
