// Compares each entry point's public API with its report in docs/api. With --update, rewrites the reports.
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { Extractor, ExtractorConfig, ExtractorLogLevel } from '@microsoft/api-extractor';

/** @type {(text: string) => { exports: Record<string, { import?: string }> }} */
const parse = JSON.parse;
const { exports } = parse(readFileSync('package.json', 'utf8'));
const scratch = mkdtempSync(join(tmpdir(), 'idempotency-api-'));

for (const [subpath, { import: file }] of Object.entries(exports)) {
  if (!file) continue;
  const name = subpath === '.' ? 'index' : subpath.slice(2);
  const entry = resolve(file.replace(/\.js$/, '.d.ts'));
  const config = ExtractorConfig.prepare({
    configObjectFullPath: undefined,
    packageJsonFullPath: resolve('package.json'),
    configObject: {
      projectFolder: resolve('.'),
      mainEntryPointFilePath: entry,
      newlineKind: 'lf',
      compiler: {
        overrideTsconfig: {
          compilerOptions: { module: 'nodenext', types: ['node'], skipLibCheck: true },
          files: [entry],
        },
      },
      apiReport: {
        enabled: true,
        reportFileName: name,
        reportFolder: resolve('docs/api'),
        reportTempFolder: scratch,
      },
      messages: {
        extractorMessageReporting: {
          default: { logLevel: ExtractorLogLevel.Warning },
          'ae-missing-release-tag': { logLevel: ExtractorLogLevel.None },
          'ae-undocumented': { logLevel: ExtractorLogLevel.None },
          // A subpath's types that it does not export itself are the root's.
          'ae-forgotten-export': {
            logLevel: name === 'index' ? ExtractorLogLevel.Error : ExtractorLogLevel.None,
          },
        },
      },
    },
  });
  const { succeeded } = Extractor.invoke(config, { localBuild: process.argv.includes('--update') });
  const report = readFileSync(`docs/api/${name}.api.md`, 'utf8');
  const fault = /^\/\/ @public \(undocumented\)\n.*|(?:[:<|=] ?)any\b.*/m.exec(report)?.[0];
  if (fault) console.error(`${name} has an export with no doc comment, or an any:\n${fault}`);
  if (!succeeded || fault) process.exitCode = 1;
}
rmSync(scratch, { recursive: true });
