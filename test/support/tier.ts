/**
 * The ecosystem tier runs the specs of entry points and of HTTP again, with the rows of their tables that
 * the other tiers have no time or no packages for.
 */
export const IS_ECOSYSTEM_TIER = 'ECOSYSTEM_TIER' in globalThis;

/** `npm run test:release` sets LONG, for what CI has no time for. */
export const IS_LONG_RUN = Boolean(process.env.LONG);
