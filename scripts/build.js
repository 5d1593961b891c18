// Builds the library twice: Jest cannot load ESM in a CommonJS app, nor the reverse in an ESM one.
import { execFile } from 'node:child_process';
import { rm, writeFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { promisify } from 'node:util';

const tsc = createRequire(import.meta.url).resolve('typescript/bin/tsc');

/** @param {string[]} flags */
function compile(...flags) {
  return promisify(execFile)(process.execPath, [tsc, '-p', 'lib/tsconfig.build.json', ...flags]);
}

await rm('dist', { recursive: true, force: true });
await Promise.all([
  compile('--outDir', 'dist/esm'),
  compile('--outDir', 'dist/cjs', '--module', 'commonjs', '--moduleResolution', 'bundler'),
]);
await writeFile('dist/cjs/package.json', '{ "type": "commonjs" }\n');
