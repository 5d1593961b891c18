import { readdirSync, readFileSync } from 'node:fs';
import { describe, expect, it } from '@jest/globals';
import ts from 'typescript';

/** Stands for the part of a message that varies, in the page and in `textOf`. */
const GAP = '…';
/** Functions that log or throw the text that they are given. */
const REPORTS =
  /(^|\.)(warn(Once|OrRefuse|OrStop)?|warnings\.\w+|misuse|misplaced|missingKey|refusal|refuse(Options|Call|\.\w+)|logError|log\.(info|error|loss))\b/;
/** Functions that return the text of warnings, and the methods of a store that do. */
const WRITES_WARNINGS = /[wW]arning|[fF]aults$|Fault$/;
const STORE_CHECKS = /^(check|risks)$/;

const page = readFileSync('docs/operations/troubleshooting.md', 'utf8');
const files = readdirSync('lib', { recursive: true, encoding: 'utf8' })
  .filter((name) => name.endsWith('.ts') && !name.startsWith('testing'))
  .map((name) => `lib/${name}`)
  .map((path) =>
    ts.createSourceFile(path, readFileSync(path, 'utf8'), ts.ScriptTarget.Latest, true),
  );
const texts = files.flatMap(textsIn);
const quotes = quotesOf(page);

/** Each piece of code in a column that is headed "Message". */
function quotesOf(markdown: string): string[] {
  return (markdown.match(/(^\|.*\n)+/gm) ?? []).flatMap((table) => {
    const [head, , ...rows] = table
      .trim()
      .split('\n')
      .map((row) => row.split('|'));
    const column = head.findIndex((title) => title.trim() === 'Message');
    if (column < 0) return [];
    return rows.flatMap((row) =>
      Array.from(row[column].matchAll(/`(.+?)`/g), ([, quote]) => quote),
    );
  });
}

function textOf(node: ts.Node): string | undefined {
  if (ts.isStringLiteralLike(node)) return node.text;
  if (ts.isTemplateExpression(node)) {
    return [node.head, ...node.templateSpans.map(({ literal }) => literal)]
      .map(({ text }) => text)
      .join(GAP);
  }
  if (!ts.isBinaryExpression(node) || node.operatorToken.kind !== ts.SyntaxKind.PlusToken) {
    return undefined;
  }
  return (textOf(node.left) ?? GAP) + (textOf(node.right) ?? GAP);
}

function textsIn(root: ts.Node): { text: string; node: ts.Node }[] {
  const found: { text: string; node: ts.Node }[] = [];
  const visit = (node: ts.Node): void => {
    const text = textOf(node);
    if (text === undefined) ts.forEachChild(node, visit);
    else found.push({ text, node });
  };
  visit(root);
  return found;
}

function isReporter(node: ts.Node): boolean {
  if (ts.isCallExpression(node)) return REPORTS.test(node.expression.getText());
  if (!ts.isFunctionDeclaration(node) && !ts.isMethodDeclaration(node)) return false;
  const name = node.name?.getText() ?? '';
  const isInStore = node.getSourceFile().fileName.startsWith('lib/stores/');
  return WRITES_WARNINGS.test(name) || (isInStore && STORE_CHECKS.test(name));
}

/** Three words in a row, which names, topics and SQL do not have. */
const isProse = (text: string): boolean => /[a-z]+ [a-z]+ [a-z]+/.test(text);

describe('the troubleshooting page', () => {
  it('has every error code', () => {
    const codes = texts
      .filter(({ node }) => node.getSourceFile().fileName === 'lib/core/errors.ts')
      .filter(({ node }) => ts.isLiteralTypeNode(node.parent))
      .map(({ text }) => text);

    expect(codes).toContain('IDEMPOTENCY_MISUSE');
    expect({ missing: codes.filter((code) => !page.includes(`\`${code}\``)) }).toEqual({
      missing: [],
    });
  });

  it('quotes only messages that the library has', () => {
    const stale = quotes.filter((quote) => !texts.some(({ text }) => text.includes(quote)));

    expect(quotes).not.toEqual([]);
    expect({ stale }).toEqual({ stale: [] });
  });

  it('quotes every message that is given to a function that warns, logs or refuses', () => {
    const messages = texts.filter(
      ({ text, node }) => isProse(text) && ts.findAncestor(node, isReporter),
    );
    const missing = messages
      .filter(({ text }) => !quotes.some((quote) => text.includes(quote)))
      .map(({ text, node }) => `${node.getSourceFile().fileName}: ${text}`);

    expect(messages).not.toEqual([]);
    expect({ missing }).toEqual({ missing: [] });
  });
});
