export { storeContract, type ContractCase, type ContractOptions } from './contract.js';
export { createTestAttempt, type TestAttemptOptions } from './test-attempt.js';
