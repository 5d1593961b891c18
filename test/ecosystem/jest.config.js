import { common } from '../../jest.config.js';

export default {
  ...common,
  // support/tier.ts says why the last two run again.
  roots: ['ecosystem', 'entry-points', 'http'].map((name) => `<rootDir>/test/${name}`),
  testPathIgnorePatterns: ['/test/http/plain/'],
  globals: { ECOSYSTEM_TIER: true },
};
