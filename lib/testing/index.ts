export { storeContract, type ContractCase, type ContractOptions } from './contract.js';
export { crashTest, type CrashScenario, type CrashTestOptions } from './crash-test.js';
export { createTestAttempt, type TestAttemptOptions } from './test-attempt.js';
