// Every TypeScript block in the docs is a copy from a file that tsc checks, every link has a target, and the manual stays short.
// A block follows `<!-- from FILE -->` or `<!-- from FILE#region -->`. With --update, the copies are rewritten.
import { execFileSync } from 'node:child_process';
import { existsSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';

const MAX_WORDS = 20_000;

/** @param {string} file */
const read = (file) => readFileSync(file, 'utf8');

/** @type {(folder: string, ending: string) => string[]} */
const filesIn = (folder, ending) =>
  readdirSync(folder, { recursive: true, encoding: 'utf8' })
    .filter((name) => name.endsWith(ending))
    .map((name) => `${folder}/${name}`);

const manual = ['README.md', ...filesIn('docs', '.md').filter((name) => !name.endsWith('.api.md'))];
const pages = [
  ...manual,
  'ARCHITECTURE.md',
  'CHANGELOG.md',
  'CONTRIBUTING.md',
  'bench/README.md',
  'sample/README.md',
  'test/chaos/README.md',
  'test/fixtures/README.md',
];

/** @type {(text: string) => [{ files: { path: string }[] }]} */
const parse = JSON.parse;
const [{ files: packed }] = parse(
  execFileSync('npm', ['pack', '--dry-run', '--json', '--ignore-scripts'], { encoding: 'utf8' }),
);

/** @param {string} target A file or a folder. */
const isPacked = (target) => packed.some(({ path }) => `${path}/`.startsWith(`${target}/`));

/** @param {string} source */
function snippet(source) {
  const [file = '', region] = source.split('#');
  const text = read(file);
  if (!region) return text;
  const [, indent, body] =
    new RegExp(`^( *)// #region ${region}\\n([^]*?)^ *// #endregion`, 'm').exec(text) ?? [];
  if (body === undefined) throw new Error(`${file} has no region ${region}.`);
  return body.replace(new RegExp(`^${indent}`, 'gm'), '');
}

/** @param {string} page */
function anchorsOf(page) {
  return [...read(page).matchAll(/^#+ (.+)$/gm)].map(([, heading = '']) =>
    heading
      .toLowerCase()
      .replace(/[^\w -]/g, '')
      .replaceAll(' ', '-'),
  );
}

/** @param {string} fault */
function fail(fault) {
  console.error(fault);
  process.exitCode = 1;
}

/** @param {string} page */
function checkSnippets(page) {
  const text = read(page);
  const fresh = text.replace(
    /(?:<!-- from (\S+) -->\n\n)?```ts\n[^]*?```/g,
    (block, /** @type {string | undefined} */ source) => {
      if (source) return `<!-- from ${source} -->\n\n\`\`\`ts\n${snippet(source)}\`\`\``;
      fail(`${page} has a TypeScript block that comes from no file.`);
      return block;
    },
  );
  if (fresh === text) return;
  if (process.argv.includes('--update')) writeFileSync(page, fresh);
  else fail(`${page} is out of date. Run: node scripts/check-docs.js --update`);
}

/** @type {(from: string, target: string, anchor?: string) => void} */
function checkLink(from, target, anchor) {
  if (!existsSync(target)) fail(`${from} links to ${target}, which does not exist.`);
  else if (isPacked(from) && !isPacked(target)) {
    fail(`${from} links to ${target}, which is not in the package.`);
  } else if (anchor && !anchorsOf(target).includes(anchor)) {
    fail(`${from} links to ${target}#${anchor}, which is no heading there.`);
  }
}

for (const page of pages) {
  checkSnippets(page);
  for (const [, path, anchor] of read(page).matchAll(/\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)/g)) {
    checkLink(page, path ? join(dirname(page), path) : page, anchor);
  }
}

const alerts = 'sample/deploy/prometheus/alerts.yml';
for (const [, page = '', anchor] of read(alerts).matchAll(/runbook: ([^#\s]+)(?:#(\S+))?/g)) {
  checkLink(alerts, page, anchor);
}

const prose = manual.map(read).join('\n');
const words = prose.split(/\s+/).length;
if (words > MAX_WORDS) fail(`The manual has ${words} words. Keep it under ${MAX_WORDS}.`);

const troubleshooting = read('docs/operations/troubleshooting.md');
for (const code of new Set(read('lib/errors.ts').match(/(?<=\| ')[A-Z_]+(?=')/g))) {
  if (!troubleshooting.includes(`\`${code}\``)) fail(`Troubleshooting lacks the code ${code}.`);
}

// A name has its place if a page or a doc comment shows it as code, or if it is declared under a doc comment.
const source = filesIn('lib', '.ts').map(read).join('\n');
const comments = source.match(/\/\*\*[^]*?\*\//g)?.join('\n');
const shown = [
  ...(`${prose}\n${comments}`.match(/```[^]*?```|`[^`\n]+`/g) ?? []),
  ...(source.match(/\*\/\n(?:@.*\n)?[^\n(:=]+/g) ?? []),
].join(' ');
for (const name of read('docs/api/names.txt').trim().split('\n')) {
  const pattern = new RegExp(`(?<!\\w)${name.replace(/[.$]/g, '\\$&')}(?!\\w)`);
  if (!pattern.test(shown)) fail(`The name ${name} is in no page and no doc comment.`);
}

if (!process.argv.includes('--update')) await import('./check-comments.js');
