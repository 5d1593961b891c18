// In the public API, every option has a doc comment with its @default, and everything that a user calls has an @example.
import { readFileSync } from 'node:fs';
import { relative } from 'node:path';
import ts from 'typescript';

/** The library constructs these, and an app only meets them. */
const NOT_CALLED = ['IdempotencyHttpException'];
/** An app calls the methods of these. A store's methods are called by the library. */
const WITH_METHODS = [
  'Attempt',
  'Idempotency',
  'IdempotencyModule',
  'IdempotencyService',
  'PresetValidator',
];

/** @type {(text: string) => { exports: Record<string, { import?: string }> }} */
const parse = JSON.parse;
const entries = Object.values(parse(readFileSync('package.json', 'utf8')).exports).flatMap(
  (entry) => entry.import?.replace(/^\.\/dist\/esm\/(.*)\.js$/, 'lib/$1.ts') ?? [],
);
const program = ts.createProgram(entries, { module: ts.ModuleKind.NodeNext, types: [] });
const checker = program.getTypeChecker();
/** @type {Set<string>} */
const faults = new Set();

/** @type {(symbol: ts.Symbol, fault: string) => void} */
function report({ name, declarations }, fault) {
  const node = declarations?.[0];
  if (!node) return;
  const file = node.getSourceFile();
  // A member that comes from Nest's or a driver's types is theirs to describe.
  if (program.isSourceFileFromExternalLibrary(file)) return;
  const { line } = file.getLineAndCharacterOfPosition(node.getStart());
  faults.add(`${relative('.', file.fileName)}:${line + 1} ${name} ${fault}.`);
}

/** @type {(symbol: ts.Symbol, tag: string) => boolean} */
const hasTag = (symbol, tag) => symbol.getJsDocTags(checker).some(({ name }) => name === tag);

/** @param {ts.Symbol} option */
function checkOption(option) {
  const text = ts.displayPartsToString(option.getDocumentationComment(checker));
  if (!text) report(option, 'has no doc comment');
  if (option.flags & ts.SymbolFlags.Optional) {
    if (!hasTag(option, 'default')) report(option, 'has no @default');
  } else if (!/\brequired\b/i.test(text)) report(option, 'does not say that it is required');
}

/** @param {ts.Symbol} symbol */
function checkExample(symbol) {
  if (!hasTag(symbol, 'example')) report(symbol, 'has no @example');
}

/** @param {ts.Symbol} member */
function isPublicMethod(member) {
  const { flags, valueDeclaration: node } = member;
  if (!node || !(flags & ts.SymbolFlags.Method) || hasTag(member, 'internal')) return false;
  const isHidden =
    ts.getCombinedModifierFlags(node) & ts.ModifierFlags.NonPublicAccessibilityModifier;
  return !isHidden && !/^(#|(on|before)(Module|Application))/.test(member.name);
}

/** @param {ts.Symbol} symbol */
function checkExport(symbol) {
  const { name, flags } = symbol;
  const members = checker.getDeclaredTypeOfSymbol(symbol).getProperties();
  const value = checker.getTypeOfSymbol(symbol);
  if (name.endsWith('Options')) members.forEach(checkOption);
  if (WITH_METHODS.includes(name)) {
    [...members, ...value.getProperties()].filter(isPublicMethod).forEach(checkExample);
  } else if (flags & ts.SymbolFlags.Class || value.getCallSignatures().length > 0) {
    if (!NOT_CALLED.includes(name)) checkExample(symbol);
  }
}

for (const entry of entries) {
  const file = program.getSourceFile(entry);
  const module = file && checker.getSymbolAtLocation(file);
  if (!module) throw new Error(`package.json exports ${entry}, which is not a module.`);
  for (const symbol of checker.getExportsOfModule(module)) {
    checkExport(symbol.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(symbol) : symbol);
  }
}
for (const fault of faults) console.error(fault);
if (faults.size > 0) process.exitCode = 1;
