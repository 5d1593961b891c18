// Every TypeScript block in the docs is a copy from a file that tsc checks, and every link has a target.
// A block follows `<!-- from FILE -->` or `<!-- from FILE#region -->`. With --update, the copies are rewritten.
import { existsSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';

const pages = [
  'README.md',
  'CHANGELOG.md',
  'CONTRIBUTING.md',
  'sample/README.md',
  ...readdirSync('docs', { recursive: true, encoding: 'utf8' })
    .filter((name) => name.endsWith('.md') && !name.endsWith('.api.md'))
    .map((name) => `docs/${name}`),
];

/** @param {string} source */
function snippet(source) {
  const [file = '', region] = source.split('#');
  const text = readFileSync(file, 'utf8');
  if (!region) return text;
  const [, indent, body] =
    new RegExp(`^( *)// #region ${region}\\n([^]*?)^ *// #endregion`, 'm').exec(text) ?? [];
  if (body === undefined) throw new Error(`${file} has no region ${region}.`);
  return body.replace(new RegExp(`^${indent}`, 'gm'), '');
}

/** @param {string} page */
function anchorsOf(page) {
  return [...readFileSync(page, 'utf8').matchAll(/^#+ (.+)$/gm)].map(([, heading = '']) =>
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

for (const page of pages) {
  const text = readFileSync(page, 'utf8');
  const fresh = text.replace(
    /(?:<!-- from (\S+) -->\n\n)?```ts\n[^]*?```/g,
    (block, /** @type {string | undefined} */ source) => {
      if (source) return `<!-- from ${source} -->\n\n\`\`\`ts\n${snippet(source)}\`\`\``;
      fail(`${page} has a TypeScript block that comes from no file.`);
      return block;
    },
  );
  if (process.argv.includes('--update')) writeFileSync(page, fresh);
  else if (fresh !== text) fail(`${page} is out of date. Run: node scripts/check-docs.js --update`);

  for (const [, path = '', anchor] of text.matchAll(/\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)/g)) {
    const target = path ? join(dirname(page), path) : page;
    if (!existsSync(target)) fail(`${page} links to ${path}, which does not exist.`);
    else if (anchor && !anchorsOf(target).includes(anchor)) {
      fail(`${page} links to ${path}#${anchor}, which is no heading there.`);
    }
  }
}

// Troubleshooting has every error code, and quotes only what the library says. In a quotation, … stands for what varies.
const troubleshooting = readFileSync('docs/operations/troubleshooting.md', 'utf8');
const source = readdirSync('lib', { recursive: true, encoding: 'utf8' })
  .filter((name) => name.endsWith('.ts'))
  .map((name) => readFileSync(`lib/${name}`, 'utf8').replace(/['"`] \+\s+['"`]/g, ''))
  .join('');
for (const code of new Set(readFileSync('lib/errors.ts', 'utf8').match(/(?<=\| ')[A-Z_]+(?=')/g))) {
  if (!troubleshooting.includes(`\`${code}\``)) fail(`Troubleshooting lacks the code ${code}.`);
}
for (const table of troubleshooting.match(/^\| Message .*\n(\|.*\n)+/gm) ?? []) {
  for (const [, quote = ''] of table.matchAll(/^\| `(.+?)`/gm)) {
    if (!quote.split('…').every((part) => source.includes(part))) {
      fail(`Troubleshooting quotes "${quote}", which the library does not say.`);
    }
  }
}

if (!process.argv.includes('--update')) await import('./check-comments.js');
