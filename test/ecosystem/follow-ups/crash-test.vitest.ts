// For Vitest. The second test is meant to fail.
import { test } from 'vitest';
import { crashCheckout } from '../../processes/programs/checkout.js';

test('a sound checkout', () => crashCheckout({ undo: 'refund' }));
test('a checkout with no undo', () => crashCheckout({}));
