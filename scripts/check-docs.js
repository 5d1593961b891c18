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

if (!process.argv.includes('--update')) await import('./check-comments.js');
