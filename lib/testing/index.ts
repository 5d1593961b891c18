export { storeContract, type ContractCase, type ContractOptions } from './contract.js';
