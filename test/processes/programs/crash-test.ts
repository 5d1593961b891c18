// For `node --test`. The second test is meant to fail.
import { test } from 'node:test';
import { crashCheckout } from './checkout.js';

await test('a sound checkout', () => crashCheckout({ undo: 'refund' }));
await test('a checkout with no undo', () => crashCheckout({}));
