import { MemoryStore } from 'nestjs-idempotency';
import { endToEndCases } from '../stores/end-to-end.js';

endToEndCases(async () => new MemoryStore());
