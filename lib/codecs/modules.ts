// Finds the app's own copy of a library, and never imports one. An import would break the bundle of
// an app that lacks the library, and could load a second copy that knows none of the app's classes.
import Module from 'node:module';
import { join, resolve } from 'node:path';
import { getMetadataStorage } from 'class-validator';

// Through the default export, since webpack rewrites calls to an imported `createRequire`.
const requireFrom = (file: string): NodeJS.Require => Module.createRequire(file);

/** Looking through every module is too slow to do for each value. */
const found = new Map<unknown, unknown[]>();

function cached<T>(key: unknown, find: () => unknown[]): T[] {
  if (!found.has(key)) found.set(key, find());
  return found.get(key) as T[];
}

/** Makes the next lookup see the modules that were loaded since the last. */
export function rescanModules(): void {
  found.clear();
}

/** Tries `find` again if it finds nothing, since the module that it needs may have been loaded since. */
export function withRescan<T>(find: () => T | undefined): T | undefined {
  const result = find();
  if (result !== undefined) return result;
  rescanModules();
  return find();
}

/** The exports of each loaded copy of a CommonJS file. Node lists it here after an `import` too, and so does Jest. */
export function findLoaded<T>(file: RegExp): T[] {
  return cached(file, () => {
    const { cache } = requireFrom(process.execPath);
    return Object.keys(cache)
      .filter((path) => file.test(path.replaceAll('\\', '/')))
      .map((path): unknown => cache[path]?.exports);
  });
}

/** A file of a package's ES module build. */
export interface EsModule {
  /** Each is resolved from the one before, and the first from the app. */
  readonly packages: readonly string[];
  /** Relative to the folder of the last one's CommonJS entry. */
  readonly file: string;
}

/** Node lists no ES modules, but `require` gives the same copy as the app's `import`. */
export function requireEsModule<T>(wanted: EsModule): T[] {
  return cached(wanted, () => {
    for (const app of [resolve(process.argv[1] ?? 'main'), resolve('main')]) {
      try {
        const entry = wanted.packages.reduce((from, name) => requireFrom(from).resolve(name), app);
        return [requireFrom(entry)(join(entry, '..', wanted.file)) as unknown];
      } catch {
        // It is not installed there, or this runtime cannot require an ES module.
      }
    }
    return [];
  });
}

const VALIDATOR = /\/class-validator\/cjs\/index\.js$/;

/** True if even our own dependency is not among the loaded files. Then the app's may not be either. */
export function isBundled(): boolean {
  return !findLoaded<{ getMetadataStorage?: unknown }>(VALIDATOR).some(
    (copy) => copy.getMetadataStorage === getMetadataStorage,
  );
}
