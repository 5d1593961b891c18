// Freezes what a build stores, as the raw rows of each store. Run it from the repository's root.
import { spawnSync } from 'node:child_process';
import { cpSync, existsSync, readFileSync, rmSync } from 'node:fs';
import { join, posix } from 'node:path';
import { common } from '../../../jest.config.js';

const [dist, folder, recorder = 'frozen'] = process.argv.slice(2);
if (!folder) {
  refuse('Usage: node test/formats/frozen/record.js <dist of a build> <new folder> [follow-ups]');
}
if (existsSync(folder)) refuse(`${folder} exists, and a fixture is never rewritten.`);
if (!existsSync(join(dist, 'esm/index.js'))) refuse(`${dist} is not the dist folder of a build.`);

// Inside the repository, the build shares Nest and the drivers with the scenarios.
const COPY = 'build/recorded';
rmSync(COPY, { recursive: true, force: true });
cpSync(dist, join(COPY, 'dist'), { recursive: true });

const { name, exports } = JSON.parse(readFileSync('package.json', 'utf8'));
const entryPoints = Object.entries(exports)
  .filter(([, files]) => files.import)
  .map(([path, files]) => [`^${posix.join(name, path)}$`, `<rootDir>/${COPY}/${files.import}`]);
const others = Object.entries(common.moduleNameMapper).filter(([path]) => !path.includes(name));
const config = {
  ...common,
  roots: ['<rootDir>/test/formats'],
  testRegex: `${recorder}/recorder\\.ts$`,
  moduleNameMapper: Object.fromEntries([...entryPoints, ...others]),
};

const { status } = spawnSync('npm', ['test', '-s', '--', '-c', JSON.stringify(config)], {
  stdio: 'inherit',
  env: { ...process.env, FIXTURE_FOLDER: folder },
});
rmSync(COPY, { recursive: true });
// Half a fixture would stand in the way of the next try.
if (status !== 0) rmSync(folder, { recursive: true, force: true });
process.exit(status ?? 1);

function refuse(message) {
  console.error(message);
  process.exit(1);
}
