// Installs test/ecosystem, unless it is up to date, and links its packages into the root's node_modules.
// Nest loads a broker's client from beside itself, and the sample and the manual's snippets import ORMs.
import { execSync } from 'node:child_process';
import {
  existsSync,
  lstatSync,
  mkdirSync,
  readFileSync,
  rmSync,
  symlinkSync,
  writeFileSync,
} from 'node:fs';
import { dirname, resolve } from 'node:path';

const folder = resolve('test/ecosystem');
/** @param {string} file */
const read = (file) => readFileSync(`${folder}/${file}`, 'utf8');
/** @type {(text: string) => { devDependencies: Record<string, string> }} */
const parse = JSON.parse;

const STAMP = 'node_modules/.installed-from';
const SOURCES = [
  'package.json',
  'package-lock.json',
  'orms/prisma/postgres.prisma',
  'orms/prisma/mysql.prisma',
];
const sources = SOURCES.map(read).join('');
const links = Object.keys(parse(read('package.json')).devDependencies).map(
  (name) => `node_modules/${name}`,
);

// An `npm install` in the root removes the links, and with them what their packages have nested.
const isWhole = links.every((link) => existsSync(link)) && existsSync(`${folder}/${STAMP}`);
if (!isWhole || read(STAMP) !== sources) install();

function install() {
  console.log('Installing the libraries of test/ecosystem, which take about 700 MB.');
  // Some ask for Node 22 and work on 20, so only errors are shown.
  execSync('npm ci --prefer-offline --loglevel=error && npm run -s generate', {
    cwd: folder,
    stdio: 'inherit',
  });
  for (const link of links) {
    if (lstatSync(link, { throwIfNoEntry: false })?.isDirectory()) {
      throw new Error(
        `The root has ${link} already. Move it from test/ecosystem/package.json to the root's.`,
      );
    }
    rmSync(link, { force: true });
    mkdirSync(dirname(link), { recursive: true });
    symlinkSync(`${folder}/${link}`, link, 'junction');
  }
  writeFileSync(`${folder}/${STAMP}`, sources);
}
