/**
 * The ecosystem tier runs test/entry-points and test/http again, with the rows of their tables that
 * the fast tier has no time or no packages for.
 */
export const IS_ECOSYSTEM_TIER = 'ECOSYSTEM_TIER' in globalThis;
