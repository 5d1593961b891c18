import { common } from '../../jest.config.js';

export default {
  ...common,
  roots: ['<rootDir>/test'],
  // support/tier.ts says why the specs outside this folder run again.
  testRegex:
    '/test/(ecosystem/.+|entry-points/.+|transactions/entry-points|http/[^/]+)\\.spec\\.ts$',
  globals: { ECOSYSTEM_TIER: true },
  testSequencer: '<rootDir>/test/ecosystem/sequencer.js',
};
