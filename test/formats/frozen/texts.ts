// The two stores that keep text in a backend of the app's. They share one fixture.
import { compareAndSetStore, keyValueStore } from 'nestjs-idempotency';
import { textShape, type Database } from './fixture.js';

function textsIn(texts: Map<string, string>, newStore: Database['newStore']): Database {
  return {
    name: 'text',
    newStore,
    dump: async () => ({ entries: [...texts].map(([key, value]) => ({ key, value })) }),
    async load({ entries = [] }) {
      texts.clear();
      for (const { key, value } of entries as Record<string, string>[]) texts.set(key, value);
    },
    shapeOf: ({ key, value }, since) => ({ key, value: textShape(value, since) }),
  };
}

export function keyValueTexts() {
  const texts = new Map<string, string>();
  return textsIn(texts, () => keyValueStore(texts));
}

export function compareAndSetTexts() {
  const texts = new Map<string, string>();
  return textsIn(texts, () =>
    compareAndSetStore({
      read: (key) => (texts.has(key) ? { value: texts.get(key)!, version: texts.get(key) } : null),
      write: (key, value, version) => texts.get(key) === version && !!texts.set(key, value),
      remove: (key, version) => texts.get(key) === version && texts.delete(key),
      async *list() {
        yield [...texts].map(([key, value]) => ({ key, value }));
      },
    }),
  );
}
