import { common } from '../../jest.config.js';

export default {
  ...common,
  roots: ['<rootDir>/test/ecosystem', '<rootDir>/test/entry-points'],
  // Adds a mutation to the tables of entry points, in support/calls.ts.
  globals: { WITH_GRAPHQL: true },
};
