// An eslint rule: no file imports itself by way of others. Imports of types count too.
import { existsSync, readFileSync } from 'node:fs';
import { basename, dirname, resolve } from 'node:path';
import ts from 'typescript';

/** @param {string} from @param {string} specifier */
function fileOf(from, specifier) {
  const file = resolve(dirname(from), specifier.replace(/\.js$/, '.ts'));
  return specifier.startsWith('.') && existsSync(file) ? [file] : [];
}

/** @type {Map<string, string[]>} */
const imports = new Map();

/** @param {string} file */
function importsOf(file) {
  if (!imports.has(file)) {
    const { importedFiles } = ts.preProcessFile(readFileSync(file, 'utf8'));
    imports.set(
      file,
      importedFiles.flatMap(({ fileName }) => fileOf(file, fileName)),
    );
  }
  return imports.get(file) ?? [];
}

/** The shortest chain of imports from one file to another. @param {string} start @param {string} end */
function chainBetween(start, end) {
  const chains = new Map([[start, [start]]]);
  for (const [file, chain] of chains) {
    for (const next of importsOf(file)) if (!chains.has(next)) chains.set(next, [...chain, next]);
  }
  return chains.get(end);
}

/** @type {import('eslint').Rule.RuleModule} */
export const noImportCycle = {
  create: (context) => ({
    /** @param {import('estree').Literal} node */
    ':matches(ImportDeclaration, ExportNamedDeclaration, ExportAllDeclaration, ImportExpression) > Literal.source'(
      node,
    ) {
      const [file] = fileOf(context.filename, String(node.value));
      const chain = file && chainBetween(file, context.filename);
      if (!chain) return;
      context.report({
        node,
        message: `Import cycle: ${chain.map((link) => basename(link)).join(' → ')}`,
      });
    },
  }),
};
