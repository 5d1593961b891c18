import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';

const COMMIT = '4c7c480';
/** Inside the project, so that it finds the installed dependencies. */
const FOLDER = 'build/first-release';
const SOURCES = ['lib', 'sample/payments/ledger.ts'];

/** Builds the first release from the repository's history, unless that has been done. */
export function buildFirstRelease(): void {
  if (existsSync(FOLDER)) return;
  const draft = `${FOLDER}.draft`;
  rmSync(draft, { recursive: true, force: true });
  mkdirSync(draft, { recursive: true });
  execFileSync('tar', ['-x', '-C', draft], { input: archive() });

  const compilerOptions = {
    noEmit: false,
    noCheck: true,
    emitDecoratorMetadata: false,
    outDir: 'dist',
  };
  const project = join(draft, 'tsconfig.build.json');
  writeFileSync(
    project,
    JSON.stringify({ extends: './tsconfig.json', compilerOptions, include: SOURCES }),
  );
  const tsc = createRequire(import.meta.url).resolve('typescript/bin/tsc');
  execFileSync(process.execPath, [tsc, '-p', project, '--noResolve'], { stdio: 'inherit' });
  renameSync(draft, FOLDER);
}

function archive(): Buffer {
  const paths = ['package.json', 'tsconfig.json', ...SOURCES];
  try {
    return execFileSync('git', ['archive', COMMIT, ...paths], { maxBuffer: 2 ** 26 });
  } catch (cause) {
    const advice = 'In a shallow clone, run: git fetch --unshallow';
    throw new Error(`The first release is built from commit ${COMMIT}. ${advice}`, { cause });
  }
}

/** `path` is a source file's, such as `lib/index`. */
export function importFirstRelease<Module>(path: string): Promise<Module> {
  return import(pathToFileURL(join(FOLDER, 'dist', `${path}.js`)).href);
}
