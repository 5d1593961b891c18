export default {
  oxc: { decorator: { legacy: true } },
  test: {
    root: import.meta.dirname,
    include: ['*.vitest.ts'],
    testTimeout: 30_000,
    cache: false,
    // Node loads the build, as it would from an app's node_modules.
    server: { deps: { external: [/\/dist\//] } },
  },
};
