import { execFileSync } from 'node:child_process';
import { mkdirSync, rmSync } from 'node:fs';

const FOLDER = 'bench/node_modules/earlier';

/** Builds the library as it was at `commit`, as the package `earlier`. */
export function buildEarlier(commit: string): void {
  rmSync(FOLDER, { recursive: true, force: true });
  mkdirSync(FOLDER);
  const paths = ['package.json', 'tsconfig.json', 'lib', 'scripts'];
  const input = execFileSync('git', ['archive', commit, ...paths], { maxBuffer: 2 ** 26 });
  execFileSync('tar', ['-x', '-C', FOLDER], { input });
  execFileSync('npm', ['run', '-s', 'build'], { cwd: FOLDER, stdio: 'inherit' });
}
