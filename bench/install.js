// Copies the built library in beside this package's Nest. A link would resolve the root's.
import { cp, rm } from 'node:fs/promises';

const target = 'node_modules/nestjs-idempotency';
await rm(target, { recursive: true, force: true });
for (const name of ['package.json', 'dist']) {
  await cp(`../${name}`, `${target}/${name}`, { recursive: true });
}
